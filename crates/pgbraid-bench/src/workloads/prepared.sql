-- Each client has accounts of its own, and a name of its own for its prepared transaction.
\set aid random(0, 12499 * :branches) * 8 + :client_id + 1
BEGIN;
UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid = :aid;
\if :client_id = 0
PREPARE TRANSACTION 'client 0';
COMMIT PREPARED 'client 0';
\elif :client_id = 1
PREPARE TRANSACTION 'client 1';
COMMIT PREPARED 'client 1';
\elif :client_id = 2
PREPARE TRANSACTION 'client 2';
COMMIT PREPARED 'client 2';
\elif :client_id = 3
PREPARE TRANSACTION 'client 3';
COMMIT PREPARED 'client 3';
\elif :client_id = 4
PREPARE TRANSACTION 'client 4';
COMMIT PREPARED 'client 4';
\elif :client_id = 5
PREPARE TRANSACTION 'client 5';
COMMIT PREPARED 'client 5';
\elif :client_id = 6
PREPARE TRANSACTION 'client 6';
COMMIT PREPARED 'client 6';
\else
PREPARE TRANSACTION 'client 7';
COMMIT PREPARED 'client 7';
\endif
