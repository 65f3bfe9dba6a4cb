"""Ridge, logistic and polynomial readouts. `task` fits one."""
