"""What a user does with one run: predict, explain, export, adopt, measure and attack."""
