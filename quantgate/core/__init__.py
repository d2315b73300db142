"""Every other package may use these modules: errors, text, progress, devices and ranks."""
