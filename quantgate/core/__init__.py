"""What every other package may use: errors, text, progress, devices and ranks."""
