"""ConceptShapes: its definition, its geometry, the rasteriser and the generator."""
