/* The barriers in a kernel (kernels/slices.cu), for one block, with epochs that wrap on the way.

   Each rank reads every x and writes its slice of every out. The stream then reads out and overwrites x.
   With FAILURE, rank VICTIM may never launch, and the abort word must end every other kernel. */

#define AGENTS RANKS
#define DATA (RANKS + RANKS * RANKS)
#define WORDS (DATA + RANKS * RANKS)
#define READS(p, a) ((a) < RANKS -> (a) != (p) : ((a) - RANKS) / RANKS == (p))
#include "memory.pml"

#define LAUNCHES 2
#define EPOCHS 8
#define X(r) (r)
#define OUT(r, slice) (RANKS + (r) * RANKS + (slice))
#define FLAG(r, from) (DATA + (r) * RANKS + (from))
#define PEER ((ME + other) % RANKS)
#define FIRST_EPOCH 5
#define NUMBER(count) ((FIRST_EPOCH + (count)) % EPOCHS)  /* memory holds counts, so that it can start at zero */
#if defined(UNSIGNED)
#define REACHED(flag) (NUMBER(flag) >= NUMBER(epoch))
#elif defined(EQUAL)
#define REACHED(flag) (NUMBER(flag) == NUMBER(epoch))
#else
#define REACHED(flag) ((NUMBER(flag) + EPOCHS - NUMBER(epoch)) % EPOCHS < EPOCHS / 2)
#endif

bool abort;

inline meet() {
  atomic { epoch++; for (other : 1 .. RANKS - 1) { store(ME, FLAG(PEER, ME), epoch) } }
  for (other : 1 .. RANKS - 1) {
    if :: REACHED(PEEK(ME, FLAG(ME, PEER))) :: abort -> goto ended fi
  }
#ifndef NO_ACQUIRE
  acquire(ME)
#endif
}

active [RANKS] proctype stream() {
  byte launch, epoch, other, value;
  for (launch : 1 .. LAUNCHES) {
#ifdef FAILURE
    if :: ME == VICTIM -> abort = true; goto ended :: skip fi;
#endif
    atomic { store(ME, X(ME), launch); release(ME) }  /* the end of the kernel before */
    meet();
    for (other : 1 .. RANKS - 1) {
      atomic { load(ME, X(PEER), value); assert(value == launch); value = 0; store(ME, OUT(PEER, ME), launch) }
    }
#ifndef NO_RELEASE
    release(ME);
#endif
#ifndef NO_LEAVE
    meet();
#endif
    atomic { for (other : 1 .. RANKS - 1) { load(ME, OUT(ME, PEER), value); assert(value == launch) }; value = 0 }
  }
ended:
  skip
}
