"""Running a model or an export on users' pictures, and writing what it finds."""
