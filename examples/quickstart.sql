-- Makes up some ratings, trains a recommender on them, and prints its advice.
-- Each of 500 viewers has a favourite among five genres, and has rated about a third of 200 films.
CREATE TABLE ratings AS
WITH genres(number, genre) AS (VALUES (0, 'comedy'), (1, 'drama'), (2, 'horror'), (3, 'musical'), (4, 'western'))
SELECT liked.genre || ' fan ' || viewer AS viewer,
       own.genre || ' ' || film AS film,
       1 + (viewer * 31 + film * 17) % 7 / 4 + film % 3 / 2 + CASE WHEN liked.genre = own.genre THEN 2 ELSE 0 END AS stars
FROM generate_series(1, 500) AS viewers(viewer)
CROSS JOIN generate_series(1, 200) AS films(film)
JOIN genres liked ON liked.number = viewer % 5
JOIN genres own ON own.number = film % 5
WHERE md5(viewer || '/' || film) < '5';

CREATE OR REPLACE MODEL films
OPTIONS (model_type = 'matrix_factorization', user_col = 'viewer', item_col = 'film', rating_col = 'stars',
         max_iterations = 100)
AS SELECT * FROM ratings;

SELECT * FROM ML.RECOMMEND(MODEL films, top_k => 3)
WHERE viewer IN ('comedy fan 5', 'horror fan 7', 'western fan 9');
