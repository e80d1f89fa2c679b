"""All that leans on behaviour that Keras does not document."""
