"""Small exact demonstrations, computed by the lab's own layers. See docs/tour.md."""
