"""Which directions are real, when they emerge, and whether gradient descent finds them."""
