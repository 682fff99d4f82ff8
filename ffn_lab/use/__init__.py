"""What is done with a trained model: evaluate, predict, inspect, edit and export."""
