/* Two ranks agree by tokens on whether an exchange takes the shortcut (transport/standing.py), for CALLS calls.

   A rank may withdraw its token at any time, and then post it anew or give up. A call that is not agreed sends a
   note, and the rank may run ahead. Both must take the shortcut at the same calls. */

#define AGENTS 2
#define DATA 4
#define WORDS 4
#define READS(p, a) ((a) / 2 != (p))
#include "memory.pml"

#define CALLS 3
#define PEER (1 - ME)
#ifdef ONE_SLOT
#define SLOT(r) (2 * (r))
#else
#define SLOT(r) (2 * (r) + rounds % 2)
#endif
#ifdef NO_TRAFFIC
#define TRAFFIC 0
#else
#define TRAFFIC (ME -> CALLS * read + written[ME] : CALLS * written[ME] + read)
#endif
#ifdef NO_ROUNDS
#define ROUND 0
#else
#define ROUND rounds
#endif
#define DOUBTED 128
#define SHORTCUT 1
#define NOTES 2

byte written[2], ways[CALLS];

inline decide(way) {
  assert(!ways[call] || ways[call] == way);
  ways[call] = way;
  call++; token = 0
}

inline post() {
  atomic { token = 1 + CALLS * TRAFFIC + ROUND; store(ME, SLOT(ME), token) }
#ifndef NO_POST_FENCE
  fence(ME)
#endif
}

inline withdraw() {
#ifndef NO_DOUBT
  store(ME, SLOT(ME), token + DOUBTED);
#endif
#ifndef NO_DOUBT_FENCE
  fence(ME);
#endif
  load(ME, SLOT(PEER), theirs);
  atomic {
#ifdef DOUBTED_IGNORED
    token = (theirs == token -> token : 0);
#else
    token = (theirs % DOUBTED == token -> token : 0);
#endif
    store(ME, SLOT(ME), token);
    theirs = 0
  }
}

inline look() {
  atomic {
    load(ME, SLOT(PEER), theirs);
#ifdef DOUBTED_AGREED
    theirs = theirs % DOUBTED;
#endif
    if :: theirs == token -> decide(SHORTCUT); rounds++ :: else fi;
    theirs = 0
  }
}

#ifdef NOT_PRECEDED
#define MAY_POST true
#else
#define MAY_POST (read <= written[ME])  /* no note has come that this call would match */
#endif

active [2] proctype rank() {
  byte call, rounds, read, token, theirs;
  do
  :: call == CALLS -> break
  :: d_step { call < CALLS && !token && read < written[PEER] -> read = written[PEER] }
  :: d_step { call < CALLS && !token -> decide(NOTES); written[ME]++ }
  :: call < CALLS && !token && MAY_POST -> post()
  :: token -> look()
  :: token -> withdraw()
  od
}
