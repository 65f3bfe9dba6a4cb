"""SIR, SAVE and pHd: estimators that need no link, only moments of x given the label."""
