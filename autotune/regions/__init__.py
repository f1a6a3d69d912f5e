"""The shape classifier, and the route that stock MLX takes on each Apple chip."""
