-- Keys look random, yet both servers get the same ones and a transaction can name one by number.
CREATE FUNCTION key_of(kind text, number bigint) RETURNS uuid LANGUAGE sql IMMUTABLE
    RETURN md5(kind || number::text)::uuid;

CREATE TABLE customer (
    id uuid NOT NULL,
    email text NOT NULL,
    name text NOT NULL,
    profile jsonb NOT NULL,
    order_count int NOT NULL
);
CREATE TABLE product (id uuid NOT NULL, title text NOT NULL, price numeric(10, 2) NOT NULL);
CREATE TABLE purchase (
    id uuid NOT NULL,
    customer_id uuid NOT NULL,
    status text NOT NULL,
    placed_at timestamptz NOT NULL,
    delivery jsonb NOT NULL
);
CREATE TABLE purchase_line (
    purchase_id uuid NOT NULL,
    line int NOT NULL,
    product_id uuid NOT NULL,
    quantity int NOT NULL,
    price numeric(10, 2) NOT NULL
);

INSERT INTO customer
SELECT key_of('customer', n), 'customer' || n || '@example.com', 'Customer ' || n,
       jsonb_build_object('language', 'en', 'newsletter', n % 3 = 0, 'tags', jsonb_build_array(n % 7, n % 11)), 0
FROM generate_series(1, :customers) n;

INSERT INTO product SELECT key_of('product', n), 'Product ' || n, 1 + n % 200 FROM generate_series(1, :products) n;

INSERT INTO purchase
SELECT key_of('purchase', n), key_of('customer', 1 + n % :customers), 'placed',
       timestamptz '2025-01-01 00:00+00' + n * interval '1 minute',
       jsonb_build_object('street', n || ' High Street', 'postcode', 10000 + n % 90000, 'express', n % 5 = 0)
FROM generate_series(1, :orders) n;

INSERT INTO purchase_line
SELECT key_of('purchase', n), line, key_of('product', 1 + (3 * n + line) % :products), line, 9.99
FROM generate_series(1, :orders) n, generate_series(1, 3) line;

ALTER TABLE customer ADD PRIMARY KEY (id), ADD UNIQUE (email);
ALTER TABLE product ADD PRIMARY KEY (id);
ALTER TABLE purchase ADD PRIMARY KEY (id), ADD FOREIGN KEY (customer_id) REFERENCES customer;
ALTER TABLE purchase_line ADD PRIMARY KEY (purchase_id, line),
    ADD FOREIGN KEY (purchase_id) REFERENCES purchase, ADD FOREIGN KEY (product_id) REFERENCES product;
CREATE INDEX ON purchase (customer_id);
CREATE INDEX ON purchase (status, placed_at);
CREATE INDEX ON purchase_line (product_id);
