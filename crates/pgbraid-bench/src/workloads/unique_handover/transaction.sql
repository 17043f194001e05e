-- The stream does not say which value the first update frees, yet the second fails if it runs earlier.
-- Each client has batons of its own, so none waits for another.
\set baton :client_id * :batons_each + random(0, :batons_each - 1)
BEGIN;
UPDATE runner SET baton = NULL, legs = legs + 1 WHERE baton = :baton RETURNING id AS giver \gset
\set taker 4 * :baton + (:giver + 1) % 4
UPDATE runner SET baton = :baton WHERE id = :taker;
COMMIT;
