-- Each client has accounts of its own, and a name of its own for its prepared transaction.
\set aid random(0, 12499 * :branches) * 8 + :client_id + 1
BEGIN;
UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid = :aid;
PREPARE TRANSACTION 'client :client_id';
COMMIT PREPARED 'client :client_id';
