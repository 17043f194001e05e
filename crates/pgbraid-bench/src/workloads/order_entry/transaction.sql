\set kind random(1, 100)
\set customer random(1, :customers)
\if :kind <= 70
    -- An order of three lines.
    \set product random(1, :products)
    BEGIN;
    UPDATE customer SET order_count = order_count + 1 WHERE id = key_of('customer', :customer);
    WITH placed AS (
        INSERT INTO purchase
        VALUES (gen_random_uuid(), key_of('customer', :customer), 'placed', now(),
                jsonb_build_object('street', :customer::int || ' High Street', 'postcode', 12345, 'express', false))
        RETURNING id
    )
    INSERT INTO purchase_line
    SELECT id, line, key_of('product', 1 + (:product::int + 97 * line) % :products::int), line, 9.99
    FROM placed, generate_series(1, 3) line;
    COMMIT;
\elif :kind <= 90
    -- A shipment.
    \set purchase random(1, :orders)
    UPDATE purchase SET status = 'shipped', delivery = delivery || jsonb_build_object('parcel', gen_random_uuid())
    WHERE id = key_of('purchase', :purchase);
\elif :kind <= 98
    -- A new customer.
    INSERT INTO customer
    VALUES (gen_random_uuid(), gen_random_uuid() || '@example.com', 'New customer',
            jsonb_build_object('language', 'en', 'newsletter', true), 0);
\else
    -- A change of the unique column.
    UPDATE customer SET email = gen_random_uuid() || '@example.com' WHERE id = key_of('customer', :customer);
\endif
