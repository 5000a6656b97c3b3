"""Making one dataset of several, with the classes that the user chooses."""
