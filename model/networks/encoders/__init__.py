"""Models in which every token sees every other: embedders, rerankers and classifiers."""
