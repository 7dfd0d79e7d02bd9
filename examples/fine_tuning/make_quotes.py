"""Writes quotes.csv: quotations and their topics, from Debian's package `fortunes`.

The topics are the names of the files in which the collection's editors put them.
"""

import csv
from pathlib import Path

FORTUNES = Path("/usr/share/games/fortunes")
TOPICS = ("art", "computers", "food", "law", "politics", "science", "sports", "work")

with Path("quotes.csv").open("w", encoding="utf-8", newline="") as file:
    table = csv.writer(file)
    table.writerow(["text", "label"])
    for topic in TOPICS:
        for quote in (FORTUNES / topic).read_text(encoding="utf-8").split("\n%\n"):
            if text := " ".join(quote.split()):
                table.writerow([text, topic])
