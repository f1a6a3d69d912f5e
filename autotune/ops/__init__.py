"""Operations: one folder for each, which is the only place that knows its arrays."""
