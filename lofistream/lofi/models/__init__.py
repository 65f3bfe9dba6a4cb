"""A fitted model: predicting, describing it, and turning it into plain weights."""
