"""`erabridge check`: cases that test a server against each revision that it speaks, and the reports on them."""
