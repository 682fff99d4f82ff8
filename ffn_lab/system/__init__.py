"""This process: its console, its environment, and loading TensorFlow and plug-ins."""
