"""`data.filter`: its syntax, its value on rows, and what a listing makes of that."""
