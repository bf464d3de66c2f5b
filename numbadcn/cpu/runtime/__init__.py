"""Holds what every CPU kernel runs on: the thread pool, vector instructions and strided memory."""
