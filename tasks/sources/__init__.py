"""Turn a source into rows. `registry` names each kind of source and of field."""
