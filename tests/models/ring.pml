/* A ring of notes (node/rings.py). The writer appends notes of any length that fits, and the reader takes all that
   has come. It gets every byte once and in order, also when the ring is full and when the counts wrap. */

#define AGENTS 2
#define WRITER 0
#define READER 1
#define CAPACITY 4
#define DATA CAPACITY
#define HEAD DATA
#define TAIL (DATA + 1)
#define WORDS (DATA + 2)
#define READS(p, a) ((p) == READER)
#include "memory.pml"

#ifdef SHORT_COUNTS
#define WRAP CAPACITY
#else
#define WRAP (2 * CAPACITY)
#endif
#define BYTES 13

#if defined(NO_WRAP_MASK)
#define HAS_ROOM (head + length - PEEK(WRITER, TAIL) <= CAPACITY)
#elif defined(OVERFULL)
#define HAS_ROOM ((head + length + WRAP - PEEK(WRITER, TAIL)) % WRAP <= CAPACITY + 1)
#else
#define HAS_ROOM ((head + length + WRAP - PEEK(WRITER, TAIL)) % WRAP <= CAPACITY)
#endif

active proctype writer() {
  byte sent, head, length;
  do
  :: sent == BYTES -> break
  :: sent < BYTES ->
    atomic {
      if
      :: length = 1
      :: sent + 2 <= BYTES -> length = 2
      :: sent + 3 <= BYTES -> length = 3
      fi
    }
    HAS_ROOM;
    do
    :: atomic { length -> sent++; store(WRITER, head % CAPACITY, sent); head = (head + 1) % WRAP; length-- }
    :: else -> break
    od;
#ifndef NO_RELEASE
    release(WRITER);
#endif
    store(WRITER, HEAD, head)
  od
}

active proctype reader() {
  byte taken, head, tail, value;
  do
  :: taken == BYTES -> break
  :: atomic { taken < BYTES && PEEK(READER, HEAD) != tail -> head = PEEK(READER, HEAD) }
#ifndef NO_ACQUIRE
    acquire(READER);
#endif
#ifdef NO_TAIL_FENCE
    store(READER, TAIL, head);  /* it overtakes the loads */
#endif
    do
    :: atomic {
        tail != head;
        load(READER, tail % CAPACITY, value);
        taken++;
        assert(value == taken);
        tail = (tail + 1) % WRAP; value = 0
      }
    :: else -> break
    od;
    store(READER, TAIL, head)
  od
}
