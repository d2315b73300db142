"""Finds writes to registers that a running wgmma may still read, in the machine code for sm_90.

A wgmma (HGMMA in the listing) reads its first operand from four registers for as long as it runs. One marked `gsb0`
closes a group, and `WARPGROUP.DEPBAR.LE gsb0, n` waits until at most n groups are running.
"""

import re

# The third turn of a loop meets all that the first two have left running.
TURNS = 3


def early_writes(listing):
    return sum(_early_writes(loop * TURNS) for loop in product_loops(listing))


def product_loops(listing):
    """Yield the instructions of each loop that holds a wgmma."""
    code, labels = [], {}
    for line in listing.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(code)
        elif instruction := re.match(r"\s+/\*\w+\*/\s+(?:@\S+ )?(.*?);", line):
            code.append(instruction[1])
            jump = re.search(r"BRA.*?(\.L\w+)", line)
            if jump and jump[1] in labels and any("HGMMA" in earlier for earlier in code[labels[jump[1]] :]):
                yield code[labels[jump[1]] :]


def _early_writes(code):
    running, open_group, count = [], set(), 0
    for line in code:
        if line.startswith("HGMMA"):
            if operand := re.match(r"HGMMA\S+ R\d+, R(\d+)\b", line):
                open_group |= set(range(int(operand[1]), int(operand[1]) + 4))
            if "gsb0" in line:
                running, open_group = [*running, open_group], set()
        elif wait := re.match(r"WARPGROUP.DEPBAR.LE gsb0, 0x(\w+)", line):
            running = running[max(0, len(running) - int(wait[1], 16)) :]
        elif (write := re.match(r"(\S+) (?:P\w+, )?R(\d+)", line)) and not write[1].startswith(("ST", "LDGSTS")):
            name, first = write[1], int(write[2])
            width = 4 if ".128" in name or name.endswith(".4") else 2 if ".64" in name or "WIDE" in name else 1
            count += not open_group.union(*running).isdisjoint(range(first, first + width))
    return count
