"""What a controller and an agent say to each other, and the loop that carries it."""
