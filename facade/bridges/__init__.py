"""Actors as tools for agent libraries, and as servers for agent protocols."""
