# What `compare` scores without a text of the user's. A chat is a list of turns, the user's first.
# Changing a word changes every figure, so comparisons from before would no longer line up.
prose:
  - >-
    A glacier begins where more snow falls in winter than melts in summer. Year after year the old layers are pressed
    by the new ones, until the air is squeezed out and the grains fuse into ice. Once it is some tens of metres thick,
    the ice starts to creep downhill under its own weight. The middle moves faster than the edges, which drag against
    the valley walls, and the surface cracks wherever the slope steepens. Stones frozen into the base scrape the rock
    beneath, so that a valley which a river had cut in the shape of a V is slowly widened into a U. When the climate
    warms, the ice keeps flowing forward, but its front melts faster than it is fed, and the glacier appears to
    retreat. It leaves behind ridges of gravel, long narrow lakes, and boulders that may have travelled a hundred
    kilometres from the cliff where they broke off. For a long time nobody could explain those boulders, and many
    scholars put them down to a great flood.
  - >-
    The tenant shall pay the rent monthly in advance, on or before the third working day of each month. If any payment
    is more than fourteen days late, the landlord may charge interest on the amount outstanding, at a rate of three
    per cent above the base rate. The tenant shall keep the interior of the property in good condition, fair wear and
    tear excepted, and shall not make any alteration without prior written consent, which shall not be unreasonably
    withheld. The landlord remains responsible for the roof, the outer walls, and the installations that supply water,
    gas and electricity. Either party may end this agreement by giving two months' notice in writing, provided that
    the notice does not expire within the first six months. The deposit shall be returned within ten days of the end
    of the tenancy, less any sums that are properly due. Where the parties cannot agree on those sums, the dispute
    shall be referred to an independent adjudicator, whose decision is final.
  - >-
    She had missed the last bus, and the shelter smelled of wet cardboard. For a while she studied the timetable as if
    it might change its mind. Then she turned up her collar and began to walk. The road ran between black hedges, and
    each time a car came she had to stand in the ditch with her bag held against her chest. At the crossroads a light
    was still burning in the garage. "We're closed," said the man under the van, without coming out. "I only want to
    use the telephone." There was a long pause, and the clink of a spanner being laid down. "It's behind the tyres.
    You have to hit it." She hit it, and dialled, and listened to it ring in the hall of a house where she had not
    lived for eleven years. She could see the little table, the bowl of keys, the coats. Nobody answered. When she
    turned round, the man was wiping his hands on a rag and looking at her shoes. "I'm going that way," he said,
    although she had not told him which way it was.
  - >-
    Sales in the third quarter rose by 4.2% to 318 million, a little less than the company had forecast in June. Most
    of the growth came from higher prices; the number of units sold was almost unchanged. The operating margin fell
    from 11.5% to 9.8%, which the board blamed on the cost of freight and on a strike that closed one warehouse for
    nineteen days. Net debt stood at 142 million at the end of September, or about 1.6 times annual earnings before
    interest, tax and depreciation. The dividend will be held at last year's level. Investors had hoped for more, and
    the shares lost 7% in early trading before recovering part of the ground. Analysts noted that inventories have now
    grown faster than revenue for three quarters in a row, which often means that discounts will follow. The company
    said that orders for the winter were in line with its expectations, and that it would review its smaller brands,
    two of which have not made a profit since they were bought.
  - >-
    Suppose that there were only finitely many prime numbers, and call them p1, p2, ..., pn. Multiply them all together
    and add one. The result, N, leaves a remainder of 1 when it is divided by any prime on the list. But every whole
    number greater than 1 has at least one prime factor, so N must have a prime factor that is not on the list, and
    the list was not complete after all. Note that N itself need not be prime: 2 × 3 × 5 × 7 × 11 × 13 + 1 = 30031,
    which is 59 × 509. A similar argument shows that the square root of 2 is irrational. If it were equal to a/b in
    lowest terms, then a² = 2b², so a would be even. Writing a = 2c gives b² = 2c², so b would be even too, which
    contradicts the assumption that the fraction was in lowest terms. In both cases we assume the opposite of what we
    want to prove, and follow it until something impossible turns up.
  - |-
    Le marché ouvre à sept heures, mais les pêcheurs arrivent bien avant le jour. Ils déchargent leurs caisses sur le quai et attendent les premiers clients en buvant un café.
    Am Wochenende fahren wir oft mit dem Zug in die Berge. Wenn das Wetter schlecht ist, bleiben wir zu Hause und kochen etwas, das lange dauert.
    La biblioteca del barrio estuvo cerrada durante dos años. Ahora tiene más luz, una sala para los niños y un patio donde se puede leer en verano.
    Зимой река замерзает, и дети ходят в школу прямо по льду. Весной приходится идти через мост.
    这家小饭馆只有六张桌子，每天中午门口都排着长队。老板说，他做的面条和三十年前一模一样。
code:
  - |
    import heapq
    from collections import defaultdict


    def shortest_paths(edges, start):
        """Return the distance from start to every node that can be reached."""
        neighbours = defaultdict(list)
        for source, target, weight in edges:
            if weight < 0:
                raise ValueError(f"negative weight on edge {source} -> {target}")
            neighbours[source].append((target, weight))

        distances = {start: 0}
        queue = [(0, start)]
        while queue:
            distance, node = heapq.heappop(queue)
            if distance > distances[node]:
                continue
            for target, weight in neighbours[node]:
                candidate = distance + weight
                if target not in distances or candidate < distances[target]:
                    distances[target] = candidate
                    heapq.heappush(queue, (candidate, target))
        return distances


    def test_unreachable_nodes_are_left_out():
        assert shortest_paths([("a", "b", 2), ("c", "a", 1)], "a") == {"a": 0, "b": 2}
  - |
    export async function fetchWithRetry(url, { attempts = 3, delay = 250 } = {}) {
      let lastError;
      for (let attempt = 0; attempt < attempts; attempt++) {
        try {
          const response = await fetch(url);
          if (response.ok) {
            return await response.json();
          }
          lastError = new Error(`Request failed with status ${response.status}`);
          if (response.status < 500) break;
        } catch (error) {
          lastError = error;
        }
        await new Promise((resolve) => setTimeout(resolve, delay * 2 ** attempt));
      }
      throw lastError;
    }

    document.querySelector("#reload").addEventListener("click", async () => {
      const list = document.querySelector("#orders");
      const orders = await fetchWithRetry("/api/orders");
      list.replaceChildren(...orders.map((order) => new Option(order.title, order.id)));
    });
  - |
    #include <stdbool.h>
    #include <stddef.h>

    #define CAPACITY 256

    /* A queue of bytes for one reader and one writer. One slot always stays empty. */
    typedef struct {
        unsigned char data[CAPACITY];
        size_t head;
        size_t tail;
    } ring_t;

    bool ring_push(ring_t *ring, unsigned char value) {
        size_t next = (ring->head + 1) % CAPACITY;
        if (next == ring->tail) {
            return false;
        }
        ring->data[ring->head] = value;
        ring->head = next;
        return true;
    }

    bool ring_pop(ring_t *ring, unsigned char *value) {
        if (ring->head == ring->tail) {
            return false;
        }
        *value = ring->data[ring->tail];
        ring->tail = (ring->tail + 1) % CAPACITY;
        return true;
    }
  - |
    CREATE TABLE loans (
        id INTEGER PRIMARY KEY,
        member_id INTEGER NOT NULL REFERENCES members (id),
        book_id INTEGER NOT NULL REFERENCES books (id),
        borrowed_on DATE NOT NULL,
        returned_on DATE,
        CHECK (returned_on IS NULL OR returned_on >= borrowed_on)
    );

    CREATE INDEX loans_by_member ON loans (member_id, borrowed_on);

    -- Members with more than two books that are overdue.
    SELECT m.name, COUNT(*) AS overdue, MIN(l.borrowed_on) AS oldest
    FROM loans AS l
    JOIN members AS m ON m.id = l.member_id
    WHERE l.returned_on IS NULL
      AND l.borrowed_on < CURRENT_DATE - INTERVAL '28 days'
    GROUP BY m.id, m.name
    HAVING COUNT(*) > 2
    ORDER BY overdue DESC, m.name;
  - |
    #!/usr/bin/env bash
    # Archives a directory, and keeps the newest seven archives.
    set -euo pipefail

    if [ "$#" -ne 2 ]; then
        echo "usage: $0 SOURCE DESTINATION" >&2
        exit 2
    fi

    source_dir=$1
    destination=$2
    archive="$destination/backup-$(date +%Y%m%d-%H%M%S).tar.gz"

    mkdir -p "$destination"
    trap 'rm -f "$archive.partial"' EXIT
    tar -czf "$archive.partial" -C "$source_dir" .
    mv "$archive.partial" "$archive"

    find "$destination" -name 'backup-*.tar.gz' | sort -r | tail -n +8 | while read -r old; do
        echo "removing $old"
        rm -- "$old"
    done
  - |
    use std::collections::HashMap;
    use std::io::{self, BufRead};

    /// Prints the ten most common words on standard input.
    fn main() -> io::Result<()> {
        let mut counts: HashMap<String, usize> = HashMap::new();
        for line in io::stdin().lock().lines() {
            for word in line?.split(|c: char| !c.is_alphabetic()) {
                if !word.is_empty() {
                    *counts.entry(word.to_lowercase()).or_insert(0) += 1;
                }
            }
        }

        let mut sorted: Vec<_> = counts.into_iter().collect();
        sorted.sort_by(|a, b| b.1.cmp(&a.1).then_with(|| a.0.cmp(&b.0)));
        for (word, count) in sorted.iter().take(10) {
            println!("{count:>6} {word}");
        }
        Ok(())
    }
chat:
  - - My tomato plants have yellow leaves near the bottom. Should I be worried?
    - >-
      Probably not. The lowest leaves get little light as the plant grows, and they often turn yellow and drop off. If
      the rest of the plant is green and still growing, you can simply remove them. Look more closely if the yellow
      leaves have brown spots with rings, since that suggests a fungus, or if the colour is spreading upwards, which
      usually means too much water or too little nitrogen.
    - They are in pots, and I water them every morning.
    - >-
      Then check that the pots drain freely, and push a finger into the soil before you water. If it is still damp a
      few centimetres down, wait a day. Frequent watering also washes nutrients out of a pot, so a liquid feed once a
      week should help once the first fruits have set.
  - - A train covers 180 km in 2 hours and 15 minutes. How long will it take to cover 300 km at the same speed?
    - |-
      First find the speed. 2 hours and 15 minutes is 2.25 hours, so the speed is 180 / 2.25 = 80 km per hour.

      Then divide the new distance by that speed: 300 / 80 = 3.75 hours.

      Since 0.75 of an hour is 45 minutes, the journey takes 3 hours and 45 minutes.
    - And if it stops twice on the way, for 8 minutes each time?
    - The two stops add 2 × 8 = 16 minutes. 3 hours and 45 minutes plus 16 minutes is 4 hours and 1 minute.
  - - |-
      Why does this print [1, 2] the second time?

      def add(item, items=[]):
          items.append(item)
          return items

      print(add(1))
      print(add(2))
    - |-
      A default value is created once, when the function is defined, and not at each call. Both calls therefore append to the same list. Use `None` as the default, and make a new list inside the function:

      ```python
      def add(item, items=None):
          if items is None:
              items = []
          items.append(item)
          return items
      ```

      Now the calls print `[1]` and `[2]`. The same applies to dictionaries, sets and any other mutable object.
  - - Write a short, polite email asking to move Thursday's meeting to next week. The test results are late.
    - |-
      Subject: Moving Thursday's meeting

      Hello everyone,

      The test results that we planned to discuss on Thursday have been delayed, and I don't expect them before Monday. Could we move the meeting to next week? Tuesday or Wednesday afternoon would suit me, but I am happy to fit in with you.

      I'm sorry for the short notice, and I will send the results as soon as I have them.

      Best regards
    - Make it one sentence, for a chat message.
    - The test results are running late, so could we move Thursday's meeting to Tuesday or Wednesday afternoon next week?
  - - >-
      Turn this into JSON with the keys item, quantity and unit: two kilos of potatoes, half a litre of cream,
      six eggs, and 250 grams of butter.
    - |-
      ```json
      [
        {"item": "potatoes", "quantity": 2, "unit": "kg"},
        {"item": "cream", "quantity": 0.5, "unit": "l"},
        {"item": "eggs", "quantity": 6, "unit": null},
        {"item": "butter", "quantity": 250, "unit": "g"}
      ]
      ```
    - What could I cook with that?
    - >-
      A potato gratin. Slice the potatoes thinly, layer them in a buttered dish, pour over the cream with some salt and
      pepper, and bake for about an hour at 170 °C. The eggs would make an omelette to go with it.
  - - What is the difference between a virus and a bacterium, and why does it matter for treatment?
    - |-
      A bacterium is a living cell that feeds and divides by itself. A virus is much smaller, and is little more than genetic material in a coat of protein; it can only multiply inside the cells of a host.

      This matters for three reasons:

      1. Antibiotics attack structures that bacteria have, such as their cell walls, so they do nothing against viruses.
      2. Taking antibiotics when they are not needed helps resistant bacteria to spread.
      3. Most colds are caused by viruses, and get better with rest and time.

      The symptoms can be similar, so see a doctor if an illness is severe or does not improve.
