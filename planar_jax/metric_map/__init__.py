"""Bundle adjustment of the map from pixels to the plane: lens, board poses and board errors."""
