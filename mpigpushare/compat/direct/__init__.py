"""Point-to-point, nonblocking and persistent calls that stay on a node's GPUs, where every rank has asked for that.

They are the staged calls, with a *parcel* in the sender's eager buffer in place of a pinned copy:

1. The sender copies its bytes there, and announces them with a header. It stages a message that finds no room, is a
   Bsend's, or is small where ranks are not time-sliced.
2. It has MPI send an empty message with the call's own communicator, rank and tag. So MPI does all the matching, and
   no receive buffer can be too short, or is touched. A message that really is empty is announced too, with no bytes.
3. A rank that receives or probes an empty message from its node takes the oldest parcel with that communicator, rank
   and tag, once the receives that it posted earlier have taken theirs. Its wait or test copies the bytes.

A collective leaves its parcels in the same way, and its request is MPI's for a barrier.
"""
