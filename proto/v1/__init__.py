"""Code generated from the schemas beside it. Run `make proto` after changing them."""
