"""Private. What a model is: from a checkpoint to its graphs, and to transformers' own model beside them."""
