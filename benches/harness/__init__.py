"""The suites and what they share. They need only the standard library, and run the rest as `workers`."""
