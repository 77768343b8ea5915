"""A small game in a real window, which knows nothing of rlgames: catch the falling balls.

Left and Right move the paddle, P pauses, and Space starts a game of ten balls. A catch is worth one
point, so a score of 9 is 90%. The score is drawn in proportional digits on a changing colour.
"""

import random

import pygame

SIDE, TOP, BALLS, FRAMES = 240, 40, 10, 30
FALL, RUN, REACH = 8, 9, 30  # pixels a frame for the ball and the paddle, and half the paddle


def main() -> None:
    pygame.display.init()
    pygame.font.init()
    window, clock = pygame.display.set_mode((SIDE, TOP + SIDE)), pygame.time.Clock()
    font = pygame.font.Font(None, 32)
    paddle = x = SIDE // 2
    y = score = left = 0
    paused = False
    while True:
        for event in pygame.event.get():
            if event.type == pygame.QUIT:
                return
            if event.type == pygame.KEYDOWN and event.key == pygame.K_SPACE and not left:
                score, left, x = 0, BALLS, random.randrange(10, SIDE - 10)
            if event.type == pygame.KEYDOWN and event.key == pygame.K_p and left:
                paused = not paused
        if left and not paused:
            keys = pygame.key.get_pressed()
            paddle += RUN * (keys[pygame.K_RIGHT] - keys[pygame.K_LEFT])
            paddle, y = max(REACH, min(paddle, SIDE - REACH)), y + FALL
            if y >= SIDE:
                score += abs(x - paddle) <= REACH
                left, x, y = left - 1, random.randrange(10, SIDE - 10), 0

        window.fill("black")
        window.fill((x // 3, 30, y // 2), (0, 0, SIDE, TOP))
        window.blit(font.render(str(score), True, "gold"), (14, 10))
        if left:
            pygame.draw.circle(window, "white", (x, TOP + y), 10)
            window.fill("green", (paddle - REACH, TOP + SIDE - 14, 2 * REACH, 14))
        else:
            window.blit(font.render("GAME OVER", True, "red"), (55, 140))
        pygame.display.flip()
        clock.tick(FRAMES)


if __name__ == "__main__":
    main()
