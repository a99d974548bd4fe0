/* Packets (kernels/packets.cu): a word holds data and its epoch, so there is no fence but the end of a kernel.

   Thread 0 has data in every call. Thread 1 has none for so long that the epoch comes round again. */

#define AGENTS RANKS
#define DATA 1
#define WORDS (4 * RANKS * (RANKS - 1))
#define READS(p, a) false
#include "memory.pml"

#define CALLS 10
#define EPOCHS 8
#define STAMP_EVERY 4
#define EPOCH (call % EPOCHS)
#define THREADS (call == 1 || call > EPOCHS -> 2 : 1)
#ifdef ONE_SLOT
#define PARITY 0
#else
#define PARITY (EPOCH % 2)
#endif
/* `other` is how many ranks the sender is before the receiver. */
#define SLOT(receiver, thread) ((((receiver) % RANKS * 2 + PARITY) * (RANKS - 1) + other - 1) * 2 + (thread))
#define PACKET(data) ((data) * EPOCHS + EPOCH)

active [RANKS] proctype kernel() {
  byte call, thread, other;
  for (call : 1 .. CALLS) {
    atomic {
      for (other : 1 .. RANKS - 1) {
        for (thread : 0 .. THREADS - 1) { store(ME, SLOT(ME + other, thread), PACKET(call)) }
#ifndef NO_STAMP
        if :: THREADS == 1 && EPOCH % STAMP_EVERY < 2 -> store(ME, SLOT(ME, 1), PACKET(0)) :: else fi
#endif
      }
    }
    for (other : 1 .. RANKS - 1) {
      for (thread : 0 .. THREADS - 1) {
        atomic { PEEK(ME, SLOT(ME, thread)) % EPOCHS == EPOCH; assert(PEEK(ME, SLOT(ME, thread)) == PACKET(call)) }
      }
    }
#ifndef NO_KERNEL_END
    release(ME)
#endif
  }
}
