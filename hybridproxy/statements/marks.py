"""How a change to a hot table shows that its effect on the cold rows has been seen to."""

# Always true. It ends a mutation's WHERE, and system.mutations keeps it as it stands here.
ACCOUNTED = "notEmpty('accounted for by hybridproxy')"
# The `log_comment` of a partition statement that a mover sends.
OWN_STATEMENT = "hybridproxy mover"
