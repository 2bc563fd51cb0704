"""Which config answers for a problem."""
