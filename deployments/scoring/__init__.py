"""Reranking: pairs of query and document in, margins out."""
