SELECT format('CREATE TABLE ledger%s (id int PRIMARY KEY, balance bigint NOT NULL, label text)', n),
       format('INSERT INTO ledger%s SELECT n, 0, md5(n::text) FROM generate_series(1, %s) n', n, :rows_each)
FROM generate_series(1, 500) n \gexec
