/* The control page (node/control.py): at every step, each rank reads every rank's word of that step. */

#define AGENTS RANKS
#define DATA (2 * RANKS)
#define WORDS (4 * RANKS)
#define READS(p, a) ((a) % RANKS != (p))
#include "memory.pml"

#define STEPS 4
#ifdef ONE_SLOT
#define PARITY 0
#else
#define PARITY (step % 2)
#endif
#define WORD(r) (PARITY * RANKS + (r))
#define TAG(r) (DATA + WORD(r))
#define STAMP (step % 4)  /* tags wrap */
#define POSTED(r) (PEEK(ME, TAG((r) % RANKS)) == STAMP)

active [RANKS] proctype rank() {
  byte step, other, word;
  for (step : 1 .. STEPS) {
    store(ME, WORD(ME), step);
#ifndef NO_RELEASE
    release(ME);
#endif
    store(ME, TAG(ME), STAMP);
    POSTED(0) && POSTED(1) && POSTED(2);
#ifndef NO_ACQUIRE
    acquire(ME);
#endif
    for (other : 1 .. RANKS - 1) {
      atomic { load(ME, WORD((ME + other) % RANKS), word); assert(word == step); word = 0 }
    }
  }
}
