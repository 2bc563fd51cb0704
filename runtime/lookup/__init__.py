"""Which config a program's problem gets, and where the results behind it come from."""
