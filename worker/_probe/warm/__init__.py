"""--warm, as the children see it. A warm process must give the result that a cold one gives.

parked       holds a process back until the next generation, and takes the launcher's orders
opening      follows the script's source up to the first statement that an import could notice
expressions  which expressions are harmless, and their values
early        makes the imports and settings that the opening asks for, and checks that the order cannot be told
preload      keeps the user's own modules from running early, and notes what may go stale
compiler     the one import from beyond the opening that is made early
teardown     shortens the exit of a rank, which the next generation waits for
"""
