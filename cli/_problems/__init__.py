"""Where `tune` and `bench` get their problems: arguments, suites, files and models."""
