"""How many rows each direction needs: predicted from one fit, and measured by refits."""
