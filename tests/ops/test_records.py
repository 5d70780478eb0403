"""Op records cannot be changed once they are defined."""

import dataclasses

import pytest

from polytape import op


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(op.Op)])
def test_a_field_of_an_op_cannot_be_assigned(field):
    record = op.registered()[0]
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(record, field, getattr(record, field))
