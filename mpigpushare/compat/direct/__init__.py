"""Point-to-point, nonblocking and persistent calls that stay on a node's GPUs, where every rank has asked for that.

1. The sender has MPI send an empty message, the *note*, with the call's own communicator, rank and tag. So MPI does
   all the matching, and no receive buffer can be too short for a note, or is touched by one.
2. On a communicator of ours it sends an *announcement*: how many bytes the note stands for, and under which tag they
   travel through the node's Group. A message that really is empty is announced too, with no bytes.
3. A rank that receives or probes an empty message from its node takes the oldest announcement with that communicator,
   rank and tag, once the receives that it posted earlier have taken theirs. Then it fetches the bytes.
"""
