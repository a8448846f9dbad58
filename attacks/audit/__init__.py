"""The attacks that test a defence's gain, with no help from its author, and the tests of those attacks."""
