"""What a pipeline and a client share: the calls that users make, their options and their files."""
