/* Claim and revoke (sharing/ledger.py). Rank 0 grants a row, revokes it, frees the memory and uses the row again.

   It may first find a claim, and put the serial back for a while.
   The others hold a ticket for either grant. None may use memory that has been freed. */

#define AGENTS RANKS
#define SERIAL 0
#define CLAIM(r) (r)
#define DATA RANKS
#define CONTENT RANKS
#define WORDS (RANKS + 1)
#define READS(p, a) (((p) == 0) != ((a) == SERIAL))
#include "memory.pml"

#define GRANTS 2
byte granted, freed;

active proctype exporter() {
  byte serial, r, claim;
  for (serial : 1 .. GRANTS) {
    store(0, SERIAL, serial);
    fence(0);
    granted = serial;
    if :: serial == 1 -> store(0, SERIAL, 0); fence(0); store(0, SERIAL, serial) :: skip fi;
    store(0, SERIAL, 0);
#ifndef NO_REVOKE_FENCE
    fence(0);
#endif
    for (r : 1 .. RANKS - 1) {
      load(0, CLAIM(r), claim);
      if :: claim -> memory[CLAIM(r)] == 0 :: else fi
    }
    atomic { freed = serial; for (r : 1 .. RANKS - 1) { assert(BUFFERED(r, CONTENT) != serial + 1) } }
    fence(0)
  }
}

active [RANKS - 1] proctype importer() {
  byte attempt, ticket, serial;
  for (attempt : 1 .. 2) {
    atomic { granted; if :: ticket = granted :: ticket = 1 fi; acquire(ME) }
    store(ME, CLAIM(ME), 1);
#ifndef NO_CLAIM_FENCE
    fence(ME);
#endif
    load(ME, SERIAL, serial);
    if :: serial == ticket -> atomic { assert(freed < ticket); store(ME, CONTENT, ticket) } :: else fi;
#ifndef NO_UNCLAIM_FENCE
    fence(ME);
#endif
    store(ME, CLAIM(ME), 0)
  }
}
