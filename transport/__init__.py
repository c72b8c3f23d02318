"""The links between domains, and the messages that they carry."""
