/* Weakly ordered memory for AGENTS agents and WORDS words, of which the first DATA can be read stale.

   A store waits in its agent's buffer, and reaches memory at any later time, in any order with that agent's
   stores to other words. A load may give the value that the word had at the agent's last acquire. Each word on
   its own stays coherent. A load that is overtaken by a later store of its own agent is not modelled.

   A model defines READS(agent, word), which only saves states. */

byte memory[WORDS];
typedef Agent { byte buffered[WORDS]; byte seen[DATA] };  /* a buffered value is kept plus one */
Agent agents[AGENTS];
hidden byte w;

#define BUFFERED(p, a) agents[p].buffered[a]
#define PEEK(p, a) (BUFFERED(p, a) -> BUFFERED(p, a) - 1 : memory[a])  /* what polling sees in the end */

inline commit(p, a) {
  if :: BUFFERED(p, a) -> memory[a] = BUFFERED(p, a) - 1; BUFFERED(p, a) = 0 :: else fi
}

inline store(p, a, value) {
  d_step {
    commit(p, a);
    BUFFERED(p, a) = (value) + 1;
    if :: (a) < DATA && READS(p, (a)) -> agents[p].seen[(a) % DATA] = value :: else fi
  }
}

inline load(p, a, into) {
  atomic { if :: agents[p].seen[a] = PEEK(p, a) :: skip fi; into = agents[p].seen[a] }
}

inline release(p) { d_step { for (w : 0 .. WORDS - 1) { commit(p, w) }; skip } }

inline acquire(p) {
  d_step { for (w : 0 .. DATA - 1) { if :: READS(p, w) -> agents[p].seen[w] = PEEK(p, w) :: else fi }; skip }
}

inline fence(p) { release(p); acquire(p) }

#define DRAIN(p, a) :: d_step { (a) < WORDS && BUFFERED(p, (a) % WORDS) -> commit(p, (a) % WORDS) }
#define DRAIN4(p, a) DRAIN(p, a) DRAIN(p, a + 1) DRAIN(p, a + 2) DRAIN(p, a + 3)
#define DRAIN12(p, a) DRAIN4(p, a) DRAIN4(p, a + 4) DRAIN4(p, a + 8)

active [AGENTS] proctype buffers() {
  assert(WORDS <= 36);
end:
  do
  DRAIN12(_pid, 0)
#if WORDS > 12
  DRAIN12(_pid, 12)
#endif
#if WORDS > 24
  DRAIN12(_pid, 24)
#endif
  od
}

#define ME (_pid - AGENTS)  /* in the processes that a model starts next */
